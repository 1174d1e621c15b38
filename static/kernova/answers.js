// Calls `onResult(failed, response)` for each htmx request from inside `selector`. `response` is undefined if none arrived.
function watchResponses(selector, onResult) {
  const isWatched = ({ detail }) => detail.ctx?.sourceElement.closest(selector);

  document.addEventListener("htmx:before:response", (event) => {
    if (!isWatched(event)) return;
    const response = event.detail.ctx.response.raw;
    // htmx would swap in an error page, or the login page after the session has expired.
    const failed = !response.ok || response.redirected;
    if (failed) event.preventDefault();
    onResult(failed, response);
  });
  document.addEventListener("htmx:error", (event) => isWatched(event) && onResult(true));
}
