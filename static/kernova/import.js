const form = document.querySelector(".kn-import");
const result = document.getElementById("import-result");

// Until htmx has initialised the form, submitting it would show the response as a bare fragment.
document.addEventListener("DOMContentLoaded", () => (document.getElementById("import-start").disabled = false));

// A preview is valid only for the submitted form values.
form.addEventListener("input", () => document.getElementById("import-preview")?.remove());
form.addEventListener("change", ({ target }) => {
  // A column mapping applies to one file, and a change to it is previewed at once.
  if (target.name === "file") document.getElementById("import-mapping")?.remove();
  if (target.name === "column_target") form.requestSubmit();
});
form.addEventListener("htmx:after:swap", () => {
  if (document.getElementById("import-problems")) document.getElementById("import-options").open = true;
});

watchResponses(".kn-import", (failed, response) => {
  if (failed) result.textContent = response ? describeErrorResponse(response) : clearFileInput();
});

function describeErrorResponse({ redirected, status, statusText }) {
  return redirected ? "Your login has ended. Reload the page." : `The server answered ${status} ${statusText}.`;
}

// A browser refuses to send a file that was saved again after it was chosen.
function clearFileInput() {
  // The theme shows the file's name in a second input.
  for (const input of form.elements.file.closest(".kn-field").querySelectorAll("input")) input.value = "";
  return "The file has changed or is too large, or the server did not answer. Choose the file again.";
}
