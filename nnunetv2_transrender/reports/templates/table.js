const table = document.getElementById("cases");
const headers = [...table.tHead.rows[0].cells];
const rows = [...table.tBodies[0].rows].map((element) => ({
  element,
  cells: [...element.cells].map((cell) => cell.textContent),
}));
const VOLUME_COLUMN = 1;
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;

// Empty cells come last in either direction.
headers.forEach((header, column) => header.querySelector("button").addEventListener("click", () => {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const compare = header.classList.contains("key") ? compareText : (first, second) => first - second;
  rows.sort(({ cells: a }, { cells: b }) => !a[column] - !b[column] || sign * compare(a[column], b[column]));
  table.tBodies[0].replaceChildren();
  for (const row of rows) table.tBodies[0].append(row.element);
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}));

// Every term must occur in the row, and >10 or <0.5 bounds the volume.
function matchesTerm(row, term) {
  const bound = /^([<>])(\d*\.?\d+)$/.exec(term);
  if (!bound) return row.cells.some((cell) => cell.toLowerCase().includes(term));
  return bound[1] === ">" ? +row.cells[VOLUME_COLUMN] > +bound[2] : +row.cells[VOLUME_COLUMN] < +bound[2];
}

document.getElementById("filter").addEventListener("input", (event) => {
  const terms = event.target.value.toLowerCase().replace(/([<>])\s+/g, "$1").split(/\s+/).filter(Boolean);
  for (const row of rows) row.element.hidden = !terms.every((term) => matchesTerm(row, term));
  const visibleCount = rows.filter((row) => !row.element.hidden).length;
  document.querySelector("output").textContent = terms.length ? `${visibleCount} of ${rows.length} cases match` : "";
});
