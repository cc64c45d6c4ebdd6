export type { Deadline } from '../shared/base/deadline.js';
export { type ErrorCode, ShardwireError } from '../shared/base/errors.js';
export type * from '../shared/channel/api.js';
export type { DropCounts } from '../shared/link/drops.js';
export type * from './api.js';
export type * from './paths/api.js';
export { createEngine } from './engine.js';
export { attach } from './attach.js';
