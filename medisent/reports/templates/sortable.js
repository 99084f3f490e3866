// A click on a heading sorts its table: by the cells' values, or else their text. Empty cells go last.
for (const table of document.querySelectorAll(".sortable")) {
  const headings = [...table.tHead.rows[0].cells], body = table.tBodies[0];
  const texts = new Intl.Collator("en", {numeric: true});
  headings.forEach((heading, column) => heading.onclick = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const number = (cell) => Number(cell.dataset.value?.replace("inf", "Infinity"));
    const isEmpty = (cell) => !cell.dataset.value && (!cell.textContent || cell.matches(".number"));
    body.append(...[...body.rows].sort((first, second) => {
      const [a, b] = [first.cells[column], second.cells[column]];
      return isEmpty(a) - isEmpty(b) || sign * (number(a) - number(b) || texts.compare(a.textContent, b.textContent));
    }));
  });
}
