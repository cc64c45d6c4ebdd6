import { ShardwireError } from '../../../shared/base/errors.js';
import { decodeFrame, encodeFrame, type FieldValues, type Frame } from '../../../shared/wire/handshake.js';
import type { Connection, Decision } from '../../api.js';
import { formatAddress } from '../../cm/address.js';
import type { Manager } from '../../cm/agreement.js';
import { Dial } from '../../cm/dial.js';
import { SocketListener } from '../../cm/listener.js';
import { EngineConnection } from '../../connection.js';
import { readWhole } from '../forming/failure.js';
import type { Address } from '../lifelines.js';

export interface Operator {
  /** Resolves to nothing to accept, or to the frame that goes back with a refusal. */
  decide(request: Frame): Promise<Buffer | undefined>;
  onConnection(connection: EngineConnection, request: Frame): void;
}

/** A mesh's listener and its calls. They are the engine's in all but the secret, which keeps other jobs out. */
export class Switchboard {
  private readonly manager: Manager;
  private readonly dials = new Set<Dial>();
  private listener: SocketListener | undefined = undefined;

  constructor(manager: Manager, secret: Buffer) {
    this.manager = { ...manager, settings: { ...manager.settings, secret } };
  }

  /** Returns the port. */
  async listen(host: string, operator: Operator): Promise<number> {
    const decide = async ({ privateData }: { privateData: Buffer }): Promise<Decision> => {
      const refusal = await operator.decide(readWhole(privateData));
      return { accept: !refusal, privateData: refusal };
    };
    const onConnection = (connection: Connection): void =>
      operator.onConnection(EngineConnection.of(connection), readWhole(connection.privateData));
    this.listener = new SocketListener(this.manager, { host, decide }, onConnection);
    return (await this.listener.open()).port;
  }

  /** Returns the connection, or the refusal. It has no deadline: the rank answers when its event loop next turns. */
  async call({ host, port }: Address, request: FieldValues): Promise<EngineConnection | Frame> {
    const options = { privateData: encodeFrame('request', request), timeoutMs: Infinity };
    const dial = new Dial(this.manager, formatAddress(host, port), options);
    this.dials.add(dial);
    void dial.finished.then(() => this.dials.delete(dial));
    try {
      return EngineConnection.of(await dial.connection);
    } catch (error) {
      const refusal = error instanceof ShardwireError && error.privateData && decodeFrame(error.privateData);
      if (refusal) return refusal;
      throw error;
    }
  }

  async close(cause: Error): Promise<void> {
    for (const dial of this.dials) dial.abort(cause);
    this.listener?.abortHandshakes();
    await Promise.all([this.listener?.close(), ...[...this.dials].map((dial) => dial.finished)]);
  }
}
