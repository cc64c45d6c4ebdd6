// Imported first: on an unsupported system the other modules would fail while loading, with a stack trace.
import { loadMainAddon } from '../../shared/native/system.js';
import { reportFailure } from './failure.js';

try {
  loadMainAddon();
} catch (error) {
  reportFailure(error);
  process.exit();
}
