const SEGMENT_ROWS = 5;

// Each segment is a bar whose length is its size. A line has the colour that the timeline gives it.
function showSegments(map, source) {
  byId("segments-section").hidden = !map;
  if (!map) return;
  const colourOf = (site) => COLOURS[source.sites.indexOf(map.sites[site])] ?? GREY;
  const fullRow = Math.max(map.rows[0].bytes, map.reserved / SEGMENT_ROWS);
  const bars = map.rows.map(({ bytes, free, runs }) => {
    const blocks = runs.map(([offset, length, site]) => {
      const style = `left: ${percent(offset, bytes)}; width: ${percent(length, bytes)}; background: ${colourOf(site)}`;
      return element("i", { style, title: `${size(length)} from ${map.sites[site]}` });
    });
    const title = `A segment of ${size(bytes)}, with ${size(free)} free`;
    return element("div", { style: `width: ${percent(bytes, fullRow)}`, title, role: "img", ariaLabel: title }, ...blocks);
  });
  const shown = map.count > map.rows.length ? ` The ${map.rows.length} largest are drawn.` : "";
  const totals = `${size(map.reserved)} is reserved in ${count(map.count)} segments, and ${size(map.free)} of it is free.`;
  byId("segments-title").textContent = `Segments of ${source.name} at ${map.when}`;
  byId("segments-about").textContent = `${totals} The largest free block is ${size(map.largest_free)}.${shown}`;
  byId("segments").replaceChildren(...bars);
  const named = map.sites.map((label, site) => [label, colourOf(site)]).filter(([, colour]) => colour !== GREY);
  const others = named.length < map.sites.length ? [["other lines", GREY]] : [];
  byId("segments-legend").replaceChildren(...[...named, ...others, ["free", "var(--free)"]].map(([label, colour]) => legendItem(colour, "", label)));
}
