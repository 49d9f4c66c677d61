// What the tab keeps across a reload. Each tab has its own, so two never overwrite each other.

const VERSION = 2;

/** Version 1 had no images, and its chat was a list of turns with no versions. */
const FROM_VERSION_1 = {
  draft: (text) => ({ text, images: [] }),
  chat({ turns = [], cleared = [] }) {
    const all = [...turns, ...cleared].map(({ question, choices, figures }) => {
      return { message: { text: question, images: [] }, choices, figures, hint: "" };
    });
    const unanswered = turns.at(-1)?.started === false ? all[turns.length - 1].message : null;
    const chain = (first, count) => ({
      parents: Array.from({ length: count }, (_, index) => [first + index, index ? first + index - 1 : null]),
      last: count ? first + count - 1 : null,
    });
    const undo = cleared.length ? { notice: "The chat was cleared.", tree: chain(turns.length, cleared.length) } : null;
    return { turns: all, tree: chain(0, turns.length - Boolean(unanswered)), undo, unanswered };
  },
};

/** A browser throws if it blocks storage, or has no room. Returns null then. */
export function withStorage(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

/** Returns whether it was kept. */
export function keep(name, value) {
  const stored = JSON.stringify({ version: VERSION, value });
  return withStorage(() => sessionStorage.setItem(`headrace.${name}`, stored)) !== null;
}

export function recall(name) {
  const stored = withStorage(() => JSON.parse(sessionStorage.getItem(`headrace.${name}`)));
  if (stored?.version === 1) return FROM_VERSION_1[name]?.(stored.value) ?? stored.value;
  return stored?.version === VERSION ? stored.value : null;
}
