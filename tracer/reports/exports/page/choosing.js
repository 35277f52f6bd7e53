const SLICES_FOR_A_KEY = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };

// Lets a mouse, a finger or the keyboard choose a moment or a range of the timeline.
class Chooser {
  constructor(timeline, onChoice) {
    Object.assign(this, { timeline, onChoice, anchor: 0, head: 0 });
    byId("timeline").addEventListener("pointerdown", (event) => this.follow(event));
    byId("timeline").addEventListener("keydown", (event) => this.press(event));
  }

  // Keys go on from what is chosen, or from the moment that is shown if everything is.
  continueFrom(first, last, moment) {
    const isOurs = Math.min(this.anchor, this.head) === first && Math.max(this.anchor, this.head) === last;
    if (!isOurs) [this.anchor, this.head] = last - first + 1 === data.slices ? [moment, moment] : [first, last];
  }

  span() {
    return [Math.min(this.anchor, this.head), Math.max(this.anchor, this.head)];
  }

  // The release may be outside the chart. A finger that scrolls the page instead cancels it.
  follow(press) {
    const { over } = this.timeline.plot;
    if (press.button || !over.contains(press.target)) return;
    const sliceOf = (event) => this.timeline.sliceAt(event.clientX - over.getBoundingClientRect().left);
    const done = new AbortController();
    const listen = (name, handler) => addEventListener(name, handler, { signal: done.signal });
    const before = [this.anchor, this.head, this.timeline.chosen];
    this.anchor = this.head = sliceOf(press);
    listen("pointermove", (event) => {
      this.head = sliceOf(event);
      this.timeline.mark(...this.span());
    });
    listen("pointerup", (event) => {
      done.abort();
      this.head = sliceOf(event);
      this.onChoice(...this.span());
    });
    listen("pointercancel", () => {
      done.abort();
      [this.anchor, this.head] = before;
      this.timeline.mark(...before[2]);
    });
  }

  press(event) {
    if (!Object.hasOwn(SLICES_FOR_A_KEY, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    this.head = Math.max(0, Math.min(data.slices - 1, this.head + SLICES_FOR_A_KEY[event.key]));
    if (!event.shiftKey) this.anchor = this.head;
    this.onChoice(...this.span());
  }
}
