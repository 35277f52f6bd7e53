const ROW_HEIGHT = 20;
const MOST_BOXES = 1500;
const LEAST_PIXELS = 2;

// Callers on top. Only the widest boxes are drawn, so a graph of any size is quick; zooming shows the rest.
class Flame {
  constructor() {
    this.zoomed = [];
    byId("search").addEventListener("input", () => this.draw());
    addEventListener("keydown", (event) => event.key === "Escape" && this.zoom([]));
  }

  // Each of `weighed` is a path of frames and its value.
  show(weighed, format) {
    const node = (frame, parent) => ({ frame, parent, value: 0, children: new Map() });
    this.root = node(null, null);
    this.format = format;
    for (const [path, value] of weighed.filter(([, value]) => value > 0)) {
      let at = this.root;
      at.value += value;
      for (const frame of path) {
        if (!at.children.has(frame)) at.children.set(frame, node(frame, at));
        at = at.children.get(frame);
        at.value += value;
      }
    }
    this.draw();
  }

  zoom(path) {
    this.zoomed = path;
    this.draw();
  }

  pathOf(node) {
    return node.parent ? [...this.pathOf(node.parent), node.frame] : [];
  }

  label(frame) {
    const [name, place] = data.frames[frame] ?? ["all"];
    return place ? `${name} ${place}` : name;
  }

  // The zoomed box, those above it at full width, and the widest of those below.
  layOut() {
    const boxes = [{ node: this.root, depth: 0, left: 0, width: 1 }];
    for (const frame of this.zoomed) {
      const node = boxes.at(-1).node.children.get(frame);
      if (!node) break;
      boxes.at(-1).above = true;
      boxes.push({ node, depth: boxes.length, left: 0, width: 1 });
    }
    const whole = boxes.at(-1).node.value;
    const least = LEAST_PIXELS / byId("flame").clientWidth;
    for (let at = boxes.length - 1; at < boxes.length; at++) {
      let { left } = boxes[at];
      for (const node of [...boxes[at].node.children.values()].sort((a, b) => b.value - a.value)) {
        const width = node.value / whole;
        if (width >= least) boxes.push({ node, depth: boxes[at].depth + 1, left, width });
        left += width;
      }
    }
    return boxes.sort((a, b) => b.width - a.width).slice(0, MOST_BOXES);
  }

  search() {
    const wanted = byId("search").value.toLowerCase();
    const matches = data.frames.map(([, , source], frame) => wanted && `${this.label(frame)} ${source ?? ""}`.toLowerCase().includes(wanted));
    const within = (node) => (matches[node.frame] ? node.value : [...node.children.values()].reduce((sum, child) => sum + within(child), 0));
    const matched = wanted && within(this.root);
    byId("matched").textContent = wanted && `${this.format(matched)} matches (${share(matched, this.root.value)})`;
    return matches;
  }

  describe(node) {
    const source = data.frames[node.frame]?.[2];
    const amount = `${this.format(node.value)} (${share(node.value, this.root.value)})`;
    return [amount, this.label(node.frame), source].filter(Boolean).join("  ·  ");
  }

  draw() {
    if (!this.root) return;
    const matches = this.search();
    const boxes = this.root.value ? this.layOut() : [];
    const pixels = byId("flame").clientWidth;
    const buttons = boxes.map(({ node, depth, left, width, above }) => {
      const title = this.describe(node);
      const tell = () => (byId("frame").textContent = title);
      const className = [data.frames[node.frame]?.[3], above && "above", matches[node.frame] && "match"].filter(Boolean).join(" ");
      const style = `top: ${depth * ROW_HEIGHT}px; left: ${100 * left}%; width: ${100 * width}%`;
      const handlers = { onclick: () => this.zoom(this.pathOf(node)), onmouseenter: tell, onfocus: tell };
      return element("button", { className, style, title, ...handlers }, width * pixels > 30 && this.label(node.frame));
    });
    byId("flame").replaceChildren(...buttons);
    byId("flame").style.height = `${ROW_HEIGHT * Math.max(0, ...boxes.map((box) => box.depth + 1))}px`;
    byId("frame").textContent = boxes.length ? "Click a frame to zoom in, and one above it to zoom out." : "There is none in the selection.";
  }
}
