/** A hardware port: a network interface, or a port of an RDMA adapter. */
export interface DevicePort {
  /** As it would follow `kind:`. */
  readonly name: string;
  /** In the device's own notation. */
  readonly addresses: readonly string[];
}

/** The listening side's view of the handshake. Behind a NAT, `peerAddress` is still the one that the peer knows. */
export interface HandshakeAddresses {
  readonly ownAddress: string;
  readonly peerAddress: string;
  /** Both sides have named their ports, so they may be expected to reach each other. */
  readonly isNamed: boolean;
}

export interface Match {
  /** Matches with a higher affinity are taken first. */
  readonly affinity: number;
  /** The IP addresses of the rail's own handshake, if they are not those of the connection's. */
  readonly between?: { readonly from: string; readonly to: string };
}

/** How a device matches its hardware ports with the peer's, to make rails. */
export interface PortMatcher {
  /** The ports that are up. `localAddress` is the handshake's. */
  list(deviceName: string | undefined, localAddress: string): DevicePort[] | Promise<DevicePort[]>;
  /** For the listening side. The peer's addresses are unchecked text. */
  match(own: DevicePort, peer: Pick<DevicePort, 'addresses'>, handshake: HandshakeAddresses): Match | undefined;
  /** For the connecting side: whether it would have chosen these addresses itself. If absent, none are allowed. */
  allows?(own: DevicePort, between: NonNullable<Match['between']>, isNamed: boolean): boolean;
}
