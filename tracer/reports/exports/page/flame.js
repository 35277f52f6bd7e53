const ROW_HEIGHT = 20;
const MOST_BOXES = 1500;
const LEAST_PIXELS = 2;
const LETTER_PIXELS = 7, MARGIN_PIXELS = 8;
const FLAME_HINT = "Choose a frame to zoom in, and one above it to zoom out. The arrow keys move between frames.";

// Gives up folders, then the function, then the whole place. A line's number is never cut.
function labelThatFits(label, letters) {
  const [, folders, place, name] = label.match(/^(.*\/)?([^/]+:\d+) in (.+)$/) ?? [];
  if (!place) return label;
  const fitting = [label, `${folders ? "…/" : ""}${place} in ${name}`, `${place} in ${name}`, place].find((each) => each.length <= letters);
  return fitting ?? name;
}

// Callers on top. Only the widest boxes are drawn, so a graph of any size is quick; zooming shows the rest.
class Flame {
  constructor() {
    this.zoomed = [];
    this.boxes = [];
    byId("search").addEventListener("input", () => this.draw());
    byId("flame").addEventListener("keydown", (event) => this.move(event));
    addEventListener("keydown", (event) => event.key === "Escape" && this.zoom([]));
    // Drawing changes the height, which an observer of the graph itself would report again.
    addEventListener("resize", () => this.pixels !== byId("flame").clientWidth && this.draw());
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
    return data.frames[frame]?.[0] ?? "all";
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
    for (let at = boxes.length - 1; at < boxes.length; at++) {
      let { left } = boxes[at];
      for (const node of [...boxes[at].node.children.values()].sort((a, b) => b.value - a.value)) {
        const width = node.value / whole;
        if (width * this.pixels >= LEAST_PIXELS) boxes.push({ node, depth: boxes[at].depth + 1, left, width });
        left += width;
      }
    }
    return boxes.sort((a, b) => b.width - a.width).slice(0, MOST_BOXES);
  }

  // A path that was copied from the page may have lost its first folders.
  search() {
    const wanted = byId("search").value.toLowerCase().trimStart().replace(/^…\/?/, "");
    const matches = data.frames.map(([label, source]) => wanted && `${label}: ${source ?? ""}`.toLowerCase().includes(wanted));
    const within = (node) => (matches[node.frame] ? node.value : [...node.children.values()].reduce((sum, child) => sum + within(child), 0));
    const matched = wanted && within(this.root);
    byId("matched").textContent = wanted && `${this.format(matched)} matches (${share(matched, this.root.value)})`;
    return matches;
  }

  describe(node) {
    const amount = `${this.format(node.value)} (${share(node.value, this.root.value)})`;
    return [amount, this.label(node.frame), data.frames[node.frame]?.[1]].filter(Boolean).join("  ·  ");
  }

  // The graph is one stop of the Tab key, which is the box that had the focus last.
  enter(box) {
    for (const each of this.boxes) each.button.tabIndex = each === box ? 0 : -1;
    this.current = box;
  }

  move(event) {
    const { node, depth, left } = this.current;
    const row = this.boxes.filter((box) => box.depth === depth).sort((a, b) => a.left - b.left);
    const next = {
      ArrowUp: () => this.boxes.find((box) => box.node === node.parent),
      ArrowDown: () => this.boxes.find((box) => box.node.parent === node),
      ArrowLeft: () => row.findLast((box) => box.left < left),
      ArrowRight: () => row.find((box) => box.left > left),
    };
    if (!Object.hasOwn(next, event.key)) return;
    event.preventDefault();
    next[event.key]()?.button.focus();
  }

  buttonFor(box, matches) {
    const { node, depth, left, width, above } = box;
    const title = this.describe(node);
    const tell = () => (byId("frame").textContent = title);
    const className = [data.frames[node.frame]?.[2], above && "above", matches[node.frame] && "match"].filter(Boolean).join(" ");
    const style = `top: ${depth * ROW_HEIGHT}px; left: ${100 * left}%; width: ${100 * width}%`;
    const handlers = { onclick: () => this.zoom(this.pathOf(node)), onmouseenter: tell, onfocus: () => (this.enter(box), tell()) };
    const letters = Math.floor((width * this.pixels - MARGIN_PIXELS) / LETTER_PIXELS);
    return element("button", { className, style, title, ariaLabel: title, ...handlers }, letters > 2 && labelThatFits(this.label(node.frame), letters));
  }

  draw() {
    if (!this.root) return;
    const hadFocus = byId("flame").contains(document.activeElement), before = this.current?.node;
    const matches = this.search();
    this.pixels = byId("flame").clientWidth;
    this.boxes = this.root.value ? this.layOut() : [];
    for (const box of this.boxes) box.button = this.buttonFor(box, matches);
    byId("flame").replaceChildren(...this.boxes.map((box) => box.button));
    byId("flame").style.height = `${ROW_HEIGHT * Math.max(0, ...this.boxes.map((box) => box.depth + 1))}px`;
    byId("frame").textContent = this.boxes.length ? FLAME_HINT : "There is none in the selection.";
    this.enter(this.boxes.find((box) => box.node === before) ?? this.boxes[0]);
    if (hadFocus) this.current?.button.focus({ preventScroll: true });
  }
}
