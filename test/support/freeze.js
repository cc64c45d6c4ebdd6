import { readdirSync, readFileSync } from 'node:fs';
import { block } from './tools.js';

/** Stops a process, and returns once it has: its threads run on for a while after the signal is sent. */
export function freeze({ pid }) {
  process.kill(pid, 'SIGSTOP');
  while (!readdirSync(`/proc/${pid}/task`).every((thread) => isStopped(pid, thread))) block(1);
}

function isStopped(pid, thread) {
  try {
    return /^State:\s+[TZ]/m.test(readFileSync(`/proc/${pid}/task/${thread}/status`, 'utf8'));
  } catch {
    // It has exited since it was listed.
    return true;
  }
}
