// Three turns with the Vercel AI SDK: a tool call and its answer, a follow-up, and an object.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const model = createOpenAI({ baseURL: `${process.argv[2]}/v1`, apiKey: "none" })("scripted");
const weather = tool({
  description: "The forecast.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `sunny in ${city}`,
});
const messages = [];
const ask = (content) => {
  messages.push({ role: "user", content });
  return { model, messages, tools: { weather }, stopWhen: stepCountIs(3), maxRetries: 0 };
};

const first = await generateText(ask("Weather in Paris?"));
messages.push(...first.response.messages);

const second = streamText(ask("Sure?"));
const streamed = await second.text;
messages.push(...(await second.response).messages);

const schema = z.object({ city: z.enum(["Paris", "Rome"]), days: z.number().int().min(1) });
const third = await generateText({ ...ask("As JSON."), output: Output.object({ schema }) });

console.log(JSON.stringify([first.text, streamed, third.output]));
