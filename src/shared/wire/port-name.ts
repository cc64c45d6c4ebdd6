/*
 * A port name: a control server's address and access token, as one word that a shell and PMI both leave alone:
 *
 *   shardwire:PORT:TOKEN@HOST,HOST,...
 *
 * The token is in hex, and each host is an IP address.
 */
import { isIP } from 'node:net';

export const PORT_TOKEN_BYTES = 16;
/** This many IPv6 addresses still fit a PMI value. */
export const MAX_PORT_HOSTS = 16;

export interface PortName {
  readonly hosts: readonly string[];
  readonly port: number;
  readonly token: Buffer;
}

export function writePortName({ hosts, port, token }: PortName): string {
  return `shardwire:${port}:${token.toString('hex')}@${hosts.join(',')}`;
}

/** Undefined if it is not one. White space around it is ignored, as names are often read from files. */
export function readPortName(text: string): PortName | undefined {
  const match = /^shardwire:(\d{1,5}):([\da-f]{32})@([\da-f.:,]{1,800})$/.exec(text.trim());
  if (!match) return undefined;
  const port = Number(match[1]);
  const hosts = match[3].split(',');
  if (port < 1 || port > 65_535 || hosts.length > MAX_PORT_HOSTS || !hosts.every(isIP)) return undefined;
  return { hosts, port, token: Buffer.from(match[2], 'hex') };
}
