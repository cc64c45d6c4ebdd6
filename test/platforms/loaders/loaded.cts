import { createEngine } from 'shardwire';
import greet from './greet.cjs';

void greet(createEngine).then(console.log);
