export const LAST_NUMBERED_STREAM = 65_535;
/** The ids in between are numbered streams too, but the engine's own: a group's messages travel on them. */
export const LAST_FIXED_STREAM = LAST_NUMBERED_STREAM + 64;

/** A side's opened streams go up in twos from here. */
export function firstOpenedId(isConnectingSide: boolean): number {
  return LAST_FIXED_STREAM + (isConnectingSide ? 1 : 2);
}

export function isOpenedByPeer(id: number, isConnectingSide: boolean): boolean {
  return id > LAST_FIXED_STREAM && id % 2 !== firstOpenedId(isConnectingSide) % 2;
}
