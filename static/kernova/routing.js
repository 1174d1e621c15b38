// Listeners are registered here, not in attributes, so that the pages need no inline script.
document.addEventListener("change", (event) => {
  event.target.closest("form[data-submit-on-change]")?.requestSubmit();
  const row = event.target.closest(".kn-fallback");
  if (row && event.target.value && !row.nextElementSibling?.matches(".kn-fallback")) addFallbackAfter(row);
});

function addFallbackAfter(row) {
  const next = row.cloneNode(true);
  const select = next.querySelector("select");
  select.removeAttribute("id");
  select.value = "";
  select.ariaLabel = `Fallback ${row.parentElement.querySelectorAll(".kn-fallback").length + 1}`;
  row.after(next);
}

watchResponses(".kn-live", (failed) => document.querySelector(".kn-live").classList.toggle("kn-stale", failed));
