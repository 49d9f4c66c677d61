// What the tab keeps across a reload. Each tab has its own, so two never overwrite each other.

const VERSION = 1;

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
  return stored?.version === VERSION ? stored.value : null;
}
