// Imported first: the other modules would meet an unsupported system while they load, and end with a stack trace.
import { loadMainAddon } from '../../shared/native/system.js';
import { reportFailure } from './failure.js';

try {
  loadMainAddon();
} catch (error) {
  reportFailure(error);
  process.exit();
}
