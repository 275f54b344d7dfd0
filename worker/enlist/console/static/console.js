// Every page works without this file. It adds keys, counts ticked letters, and refreshes pages.
const all = (selector) => [...document.querySelectorAll(selector)];

addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox]), textarea, select");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const rows = all("a.row");
  const item = event.target.closest(".rows li");
  const at = rows.indexOf(item?.querySelector("a.row"));
  if (event.key === "/") all("[type=search], header input").pop()?.focus();
  else if (event.key === "j") rows[at + 1]?.focus();
  else if (event.key === "k") rows[at - 1]?.focus();
  else if (event.key === "x") item?.querySelector("[type=checkbox]")?.click();
  else return;
  event.preventDefault();
});

function countTicks() {
  const ticked = all("[name=letter]:checked").length;
  for (const label of all("[data-chosen]"))
    label.textContent = ticked ? `${ticked} ticked` : label.dataset.chosen;
}
addEventListener("change", countTicks);
addEventListener("pageshow", countTicks);

let drawn;
async function refresh() {
  if (document.hidden || String(getSelection())) return;
  const html = await fetch(location.href).then((answer) => answer.text(), () => "");
  const fresh = new DOMParser().parseFromString(html, "text/html").querySelector("main");
  const isAnswered = fresh && !fresh.querySelector("[data-error]");
  document.querySelector("#stale").hidden = isAnswered;
  if (!isAnswered || html === drawn) return;
  drawn = html;
  const controls = "main a, main button, main summary";
  const focused = all(controls).indexOf(document.activeElement);
  const opened = all("details").map((details) => details.open);
  document.querySelector("main").replaceWith(fresh);
  all("details").forEach((details, n) => (details.open = opened[n] ?? details.open));
  all(controls)[focused]?.focus({ preventScroll: true });
}

(function later() {
  const seconds = document.querySelector("main").dataset.refresh;
  if (seconds) setTimeout(() => refresh().finally(later), seconds * 1000);
})();
