// Asks for the token, and tries it.

import { request, token } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { LOGO } from "./widgets.js";

// Says what is wrong with it, if anything.
async function attempt(bearer) {
  if (!/^[ -~]+$/.test(bearer)) return "A token has only letters, digits and punctuation of ASCII.";
  try {
    await request("v1/dashboard/live?span_ms=0", { bearer });
    token.set(bearer);
  } catch (error) {
    return error.status === 401 ? "The node refused that token." : `${sentence(error.message)}.`;
  }
}

export function signIn(complaint, done) {
  const field = h("input", {
    id: "token",
    type: "password",
    autocomplete: "current-password",
    required: true,
  });
  const [verdict, button] = [
    h("p", { role: "alert" }, complaint),
    h("button", { class: "primary" }, "Sign in"),
  ];
  async function onsubmit(event) {
    event.preventDefault();
    [verdict.textContent, button.disabled] = ["", true];
    const fault = await attempt(field.value.trim());
    if (!fault) return done();
    [verdict.textContent, button.disabled] = [fault, false];
    field.select();
  }
  const hint = [
    "This node asks for its ",
    h("code", {}, "http.token"),
    ". It is kept until you close this tab.",
  ];
  const form = h(
    "form",
    { id: "sign-in", class: "card", onsubmit },
    h("img", { src: LOGO, alt: "", width: 40, height: 40 }),
    h("h1", {}, "Sign in to Greenroom"),
    h("p", { class: "quiet" }, hint),
    h("label", { for: "token" }, "Token"),
    field,
    verdict,
    button,
  );
  document.title = "Sign in · Greenroom";
  document.body.replaceChildren(h("main", { class: "door" }, form));
  field.focus();
}
