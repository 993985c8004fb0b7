// The two lanes and the three figures, from the "timeline" of each streamed chunk.

const ROUNDS_SHOWN = 14;
const show = (id, text) => (document.getElementById(id).textContent = text);

export class Timeline {
  recent = [];
  rounds = 0;
  tokens = 0;
  hits = 0;
  misses = 0;

  add(round) {
    const end = round.verifier.at(-1)[2];
    if (this.start === undefined) {
      this.start = end; // as elsewhere, speed counts from the first token
    } else {
      this.rounds += 1;
      this.tokens += round.tokens.length;
      this.hits += round.hit === true;
      this.misses += round.hit === false;
      show("speed", (this.tokens / (end - this.start)).toFixed(1));
      show("yield", (this.tokens / this.rounds).toFixed(2));
      show("hits", this.hits + this.misses ? `${Math.round((100 * this.hits) / (this.hits + this.misses))}%` : "–");
    }
    this.recent = [...this.recent, round].slice(-ROUNDS_SHOWN);
    this.draw(this.recent[0].verifier[0][1], end);
  }

  draw(from, to) {
    const share = (seconds) => `${(100 * seconds) / (to - from)}%`;
    for (const lane of ["verifier", "speculator"]) {
      const bars = this.recent.flatMap((round) => round[lane]).map(([kind, start, end]) => {
        const bar = document.createElement("i");
        bar.className = kind;
        bar.title = `${kind}, ${(1000 * (end - start)).toFixed(1)} ms`;
        Object.assign(bar.style, { left: share(start - from), width: share(end - start) });
        return bar;
      });
      document.getElementById(lane).replaceChildren(...bars);
    }
    show("span", `the last ${(to - from).toFixed(2)} s`);
  }
}
