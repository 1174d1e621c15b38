// Streams the text of the first unfinished turn. The server renders everything else, and htmx swaps it in.
const conversation = document.querySelector(".kn-playground");
// `renderedLength` counts the characters that the server renders above the round's tool calls.
let stream = null;

const findLiveReply = () => document.querySelector("[data-events-url]");

function followActiveTurn() {
  const url = findLiveReply()?.dataset.eventsUrl;
  if (url !== stream?.url) {
    stream?.source.close();
    stream = url ? openStream(url) : null;
  }
  renderText();
}

function openStream(url) {
  const source = new EventSource(url);
  const state = { url, source, text: "", renderedLength: 0 };
  source.addEventListener("text_delta", ({ data }) => {
    state.text += JSON.parse(data).text;
    renderText();
  });
  source.addEventListener("text_reset", () => {
    Object.assign(state, { text: "", renderedLength: 0 });
    renderText();
  });
  source.addEventListener("model_request", ({ data }) => {
    if (JSON.parse(data).data.tool_calls?.length) state.renderedLength = state.text.length;
  });
  for (const type of ["model_request", "tool_call", "approval_requested", "finished"]) {
    source.addEventListener(type, () => findLiveReply()?.closest(".kn-turn").dispatchEvent(new Event("refresh")));
  }
  return state;
}

function renderText() {
  if (stream) findLiveReply().textContent = stream.text.slice(stream.renderedLength);
}

// Keeps the composer in view while the conversation grows, unless the reader has scrolled up.
let previousHeight = conversation.offsetHeight;
new ResizeObserver(() => {
  const composer = document.getElementById("composer");
  const growth = conversation.offsetHeight - previousHeight;
  previousHeight += growth;
  if (growth > 0 && composer?.getBoundingClientRect().top - growth < innerHeight) composer.scrollIntoView({ block: "nearest" });
}).observe(conversation);

conversation.addEventListener("keydown", (event) => {
  if (event.target.name !== "message" || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
watchResponses(".kn-playground", (failed) => (document.getElementById("offline").hidden = !failed));
new MutationObserver(followActiveTurn).observe(conversation, { childList: true });
followActiveTurn();
