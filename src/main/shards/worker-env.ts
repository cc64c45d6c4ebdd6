// A worker runs whatever NODE_OPTIONS preloads. A monitoring agent is meant for the application: in a shard it would
// bind its port a second time, or patch what the shard relies on.

/** Node splits at spaces outside double quotes. */
const WORD = /(?:"(?:\\.|[^"\\])*"|[^ "])+/g;
const PRELOAD_FLAG = /^(?:-r|--require|--import|--loader|--experimental-loader)$/;
/** Under Yarn's Plug'n'Play no package can be found without these. */
const PNP_FILE = /[/=]\.pnp\.(?:c?js|loader\.mjs)"?$/;
const SYMLINK_FLAG = /^--preserve-symlinks(?:-main)?$/;

/** This process's variables, with no more of NODE_OPTIONS than it takes to find modules as the application does. */
export function workerEnv(): Record<string, string> {
  const words = process.env.NODE_OPTIONS?.match(WORD) ?? [];
  const kept = words.flatMap((word, index) => {
    if (SYMLINK_FLAG.test(word)) return [word];
    if (!PNP_FILE.test(word)) return [];
    if (PRELOAD_FLAG.test(word.split('=')[0])) return [word];
    return PRELOAD_FLAG.test(words[index - 1]) ? [words[index - 1], word] : [];
  });
  return { ...process.env, NODE_OPTIONS: kept.join(' ') };
}
