// Not deferred, so that a change event fired while the page is loading is not lost.
document.addEventListener("change", ({ target }) => {
  if (!target.matches(".kn-filters select")) return;
  if (target.name === "tenant") target.form.elements.agent.value = "";
  target.form.requestSubmit();
});
