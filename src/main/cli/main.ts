#!/usr/bin/env node
import { Command } from 'commander';
import { ShardwireError } from '../../shared/base/errors.js';
import { requireInPlace } from '../../shared/native/files.js';
import { addDoctorCommand } from './doctor.js';
import { addPathsCommands } from './paths.js';
import { addPerfCommands } from './perf/commands.js';

const enum Exit {
  Failed = 1,
  Misused = 2,
}

const { version } = requireInPlace('./package.json') as { version: string };
const program = new Command('shardwire')
  .description('Tools of the shardwire transport engine. They exit with 1 on a failure, and with 2 on bad input.')
  .version(version)
  .showHelpAfterError('Add --help for the usage.')
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : Exit.Misused));
addDoctorCommand(program);
addPerfCommands(program);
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
