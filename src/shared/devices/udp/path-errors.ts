import { constants } from 'node:os';

const { EACCES, ECONNREFUSED, EHOSTUNREACH, EMSGSIZE, ENETDOWN, ENETUNREACH, ENOPROTOOPT, EOPNOTSUPP, EPERM, EPROTO } =
  constants.errno;
/** node:os does not list these. */
const [ENONET, EHOSTDOWN] = [64, 112];

/** What Linux makes of ICMP messages, missing routes and firewall rules. */
const PATH_ERRORS = new Set([
  EACCES,
  ECONNREFUSED,
  EHOSTDOWN,
  EHOSTUNREACH,
  EMSGSIZE,
  ENETDOWN,
  ENETUNREACH,
  ENONET,
  ENOPROTOOPT,
  EOPNOTSUPP,
  EPERM,
  EPROTO,
]);

/** Whether -errno is about the path, not the socket. Paths recover and ICMP can be forged, so it fails no link. */
export function isPathError(result: number): boolean {
  return PATH_ERRORS.has(-result);
}
