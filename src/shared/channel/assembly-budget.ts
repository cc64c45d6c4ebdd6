export const ASSEMBLY_BUDGET_BYTES = 128 * 1024 * 1024;

export interface Assembler {
  /** Its turn has come. */
  onAdmitted(): void;
}

/** Holds one connection's messages under assembly to a budget. Streams take turns in it, and one message always fits. */
export class AssemblyBudget {
  private usedBytes = 0;
  private readonly admitted = new Map<Assembler, number>();
  private readonly waiting = new Map<Assembler, number>();

  /** False if it has to wait for its turn. Either way it calls `leave` in the end. */
  enter(assembler: Assembler, messageBytes: number): boolean {
    if (this.admitted.has(assembler)) return true;
    if (this.waiting.size === 0 && this.tryAdmit(assembler, messageBytes)) return true;
    this.waiting.set(assembler, messageBytes);
    return false;
  }

  leave(assembler: Assembler): void {
    this.usedBytes -= this.admitted.get(assembler) ?? 0;
    this.admitted.delete(assembler);
    this.waiting.delete(assembler);
    for (const [next, messageBytes] of this.waiting) {
      if (!this.tryAdmit(next, messageBytes)) return;
      this.waiting.delete(next);
      next.onAdmitted();
    }
  }

  private tryAdmit(assembler: Assembler, messageBytes: number): boolean {
    if (this.usedBytes > 0 && this.usedBytes + messageBytes > ASSEMBLY_BUDGET_BYTES) return false;
    this.usedBytes += messageBytes;
    this.admitted.set(assembler, messageBytes);
    return true;
  }
}
