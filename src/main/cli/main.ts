#!/usr/bin/env node
import './preflight.js';
import { Command } from 'commander';
import { requireInPlace } from '../../shared/native/files.js';
import { addDoctorCommand } from './doctor.js';
import { Exit, reportFailure } from './failure.js';
import { addPathsCommands } from './paths.js';
import { addPerfCommands } from './perf/commands.js';

const { version } = requireInPlace('./package.json') as { version: string };
const program = new Command('shardwire')
  .description('Tools of the shardwire transport engine. They exit with 1 on a failure, and with 2 on bad input.')
  .version(version)
  .showHelpAfterError('Add --help for the usage.')
  .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : Exit.Misused));
addDoctorCommand(program);
addPerfCommands(program);
addPathsCommands(program);

// For example EPIPE, when the output is piped to `head`.
process.stdout.on('error', () => process.exit(Exit.Failed));
await program.parseAsync().catch(reportFailure);
