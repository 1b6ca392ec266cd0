// Sorts the table of layers when a heading is pressed, and filters its rows by name.
const body = document.querySelector("#layers tbody");
const headings = [...document.querySelectorAll("#layers th")];
const rows = [...body.rows];
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of headings) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const order = (first, second) => {
    const [a, b] = [first.cells[heading.cellIndex], second.cells[heading.cellIndex]];
    if (!("value" in a.dataset)) return sign * collator.compare(a.textContent, b.textContent);
    const [x, y] = [Number(a.dataset.value), Number(b.dataset.value)];
    // A cell without a number goes last, in either direction.
    return isNaN(x) || isNaN(y) ? Number(isNaN(x)) - Number(isNaN(y)) : sign * (x - y);
  };
  // All rows are removed at once, because moving them one by one takes quadratic time.
  body.replaceChildren();
  for (const row of [...rows].sort(order)) body.append(row);
}

for (const heading of headings) heading.addEventListener("click", () => sortBy(heading));
document.querySelector("#filter").addEventListener("input", ({ target }) => {
  const wanted = target.value.toLowerCase();
  for (const row of rows) row.hidden = !row.cells[1].textContent.toLowerCase().includes(wanted);
});
