// Lists the texts and pictures of a page that stick out of their box, or that overlap.
() => {
  const boxes = [], faults = [], range = document.createRange();
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    const parent = node.parentElement;
    if (!node.data.trim() || !parent.checkVisibility() || parent.closest("option, textarea")) continue;
    range.selectNodeContents(node);
    for (const box of range.getClientRects()) boxes.push({ box, node, parent, what: node.data.trim().slice(0, 40) });
  }
  for (const node of document.querySelectorAll("img:not(.evidence), input, select, textarea")) {
    if (node.checkVisibility()) boxes.push({ box: node.getBoundingClientRect(), node, parent: node, what: node.alt || node.tagName });
  }
  for (const { box, parent, what } of boxes) {
    const room = (parent.closest("td, th, figure, .tile, .card") ?? document.body).getBoundingClientRect();
    const right = Math.min(room.right, innerWidth, parent.closest(".card")?.getBoundingClientRect().right ?? 1e9);
    if (box.width && (box.left < room.left - 1 || box.right > right + 5)) faults.push(`cut off: ${what}`);
  }
  boxes.sort((a, b) => a.box.top - b.box.top);
  boxes.forEach((a, i) => {
    for (let j = i + 1; j < boxes.length && boxes[j].box.top < a.box.bottom - 4; j++) {
      const b = boxes[j];
      const shared = Math.min(a.box.right, b.box.right) - Math.max(a.box.left, b.box.left);
      if (shared > 2 && a.node !== b.node) faults.push(`overlap: ${a.what} / ${b.what}`);
    }
  });
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  return faults.slice(0, 5);
}
