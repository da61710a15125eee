// Keeps the reader's place across a reload: scroll positions, the focus and the selected text.

const FOCUSABLE = "button, input, select, summary, .chart, .scroll";

// Describes an element by its position within the nearest one with an id, since a newer page may have more.
function describeElement(element, selector) {
  const parent = element.parentElement.closest("[id]:not(.chart *)") ?? document.body;
  return { id: parent.id, selector, index: all(selector, parent).indexOf(element) };
}

const findParent = (id) => (id ? byId(id) : document.body);
const findElement = ({ id, selector, index }) => findParent(id) && all(selector, findParent(id))[index];

function describeSelection() {
  if (getSelection().isCollapsed) return null;
  const range = getSelection().getRangeAt(0);
  const ancestor = range.commonAncestorContainer;
  const parent = (ancestor.closest ? ancestor : ancestor.parentElement).closest("[id]") ?? document.body;
  const before = new Range();
  before.setStart(parent, 0);
  before.setEnd(range.startContainer, range.startOffset);
  return { id: parent.id, offset: before.toString().length, text: range.toString() };
}

// Returns the text node that has a character of an element's text, and the offset within it.
function locateCharacter(parent, offset) {
  const walker = document.createTreeWalker(parent, NodeFilter.SHOW_TEXT);
  while (walker.nextNode() && offset >= walker.currentNode.length) offset -= walker.currentNode.length;
  return [walker.currentNode, offset];
}

// Selects the same text again, at the place nearest to where it was. It may be gone.
function restoreSelection({ id, offset, text }) {
  const parent = findParent(id);
  if (!parent || !text) return;
  const starts = [parent.textContent.indexOf(text, offset), parent.textContent.lastIndexOf(text, offset)].filter((start) => start >= 0);
  if (!starts.length) return;
  const start = nearest(starts, (candidate) => Math.abs(candidate - offset));
  const [lastNode, lastOffset] = locateCharacter(parent, start + text.length - 1);
  getSelection().setBaseAndExtent(...locateCharacter(parent, start), lastNode, lastOffset + 1);
}

function saveReadingPosition() {
  const scrolled = all(".scroll").filter((table) => table.scrollTop || table.scrollLeft);
  const focused = document.activeElement;
  saveState({
    position: {
      top: scrollY,
      tables: scrolled.map((table) => ({ ...describeElement(table, ".scroll"), left: table.scrollLeft, top: table.scrollTop })),
      focus: focused?.matches(FOCUSABLE) ? describeElement(focused, FOCUSABLE) : null,
      selection: describeSelection(),
    },
  });
}

function restoreReadingPosition({ top, tables, focus, selection }) {
  if (focus) findElement(focus)?.focus({ preventScroll: true });
  for (const table of tables) findElement(table)?.scrollTo(table.left, table.top);
  if (selection) restoreSelection(selection);
  scrollTo(0, top);
  saveState({ position: null });
}

if (state.position) restoreReadingPosition(state.position);
