#!/usr/bin/env node
import { createRequire } from 'node:module';
import { Command } from 'commander';
import { ShardwireError } from '../../shared/base/errors.js';
import { addPathsCommands } from './paths.js';

const enum Exit {
  Failed = 1,
  Misused = 2,
}

const { version } = createRequire(import.meta.url)('../../../package.json') as { version: string };
const program = new Command('shardwire')
  .description('Tools of the shardwire transport engine. They exit with 1 on a failure, and with 2 on bad input.')
  .version(version)
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : Exit.Misused));
addPathsCommands(program);

let wantsJson = false;
program.hook('preAction', (_, command) => void (wantsJson = command.opts().json === true));
await program.parseAsync().catch((error: unknown) => {
  if (!(error instanceof ShardwireError)) throw error;
  const { code, message } = error;
  if (wantsJson) console.log(JSON.stringify({ error: { code, message } }));
  console.error(`shardwire: ${message} (${code})`);
  process.exitCode = code === 'ERR_INVALID_ARGUMENT' ? Exit.Misused : Exit.Failed;
});
