import { randomBytes } from 'node:crypto';
import { networkInterfaces } from 'node:os';
import type { Command } from 'commander';
import { messageOf } from '../../shared/base/errors.js';
import { DEVICE_KINDS } from '../../shared/devices/index.js';
import { missingAddon } from '../../shared/native/addon.js';
import { hasTls } from '../cm/tls-session.js';
import { createEngine } from '../engine.js';
import { type Limit, readLimits } from './limits.js';
import { parseList } from './values.js';

interface Finding {
  readonly device: string;
  readonly usable: boolean;
  readonly reason?: string;
  /** What it uses if there is a secret or `tls`. */
  readonly cipher?: string;
}

export function addDoctorCommand(program: Command): void {
  program
    .command('doctor')
    .description('try each device on this host, and show the limits that matter; exits with 1 if none is usable')
    .option('--device <names>', `only these, as kind or kind:name (default: ${DEVICE_KINDS.join(',')})`, parseList)
    .option('--json', 'print JSON')
    .action(doctor);
}

async function doctor({ device = DEVICE_KINDS, json }: { device?: readonly string[]; json?: boolean }): Promise<void> {
  const devices = [];
  for (const each of device) devices.push(await tryDevice(each));
  const limits = process.platform === 'linux' ? readLimits() : [];
  const addon = { loaded: missingAddon === undefined, reason: missingAddon };
  const sections = [
    ['Addon', addon.loaded ? '  loaded' : `  not loaded, so tcp runs on node:net: ${missingAddon}`],
    ['Devices', ...devices.map(describeDevice)],
    ['Limits', ...limits.map(describeLimit)],
  ].filter((lines) => lines.length > 1);
  console.log(
    json ? JSON.stringify({ addon, devices, limits }) : sections.map((lines) => lines.join('\n')).join('\n\n'),
  );
  if (!devices.some(({ usable }) => usable)) process.exitCode = 1;
}

/** Connects to itself over the device. A connection exists only once data has crossed it both ways. */
async function tryDevice(device: string): Promise<Finding> {
  // With tcp as the fallback, `skipped` says why this device failed.
  const engine = await createEngine({ devices: [device, 'tcp'], secret: hasTls ? randomBytes(32) : undefined });
  const host = networkInterfaces()[device.split(':')[1]]?.find(({ scopeid }) => !scopeid)?.address;
  try {
    const { skipped, cipher } = await engine.connect((await engine.listen({ host }, () => undefined)).address);
    const reason = skipped.find((skip) => skip.device === device)?.reason;
    return reason === undefined ? { device, usable: true, cipher } : { device, usable: false, reason };
  } catch (error) {
    return { device, usable: false, reason: messageOf(error) };
  } finally {
    await engine[Symbol.asyncDispose]();
  }
}

function describeDevice({ device, reason, cipher }: Finding): string {
  const usable = cipher
    ? `usable, with ${cipher} given a secret or certificates`
    : `usable, ${hasTls ? 'within this host and' : 'but on this runtime only'} unencrypted`;
  return `  ${device.padEnd(20)}${reason === undefined ? usable : `not usable: ${reason}`}`;
}

function describeLimit({ name, value, unit, isLow, matters, command }: Limit): string {
  const amount = typeof value === 'number' ? `${value.toLocaleString('en')} ${unit}` : value;
  const indent = `\n${' '.repeat(22)}`;
  return `  ${name.padEnd(20)}${amount}${isLow ? ' (low)' : ''}${indent}${matters}${indent}To raise it: ${command}`;
}
