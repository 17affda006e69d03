// The page that takes a user's password or a token.

import { Refusal, request } from "./api.js";
import { el, fill, input } from "./dom.js";
import { keepLogin } from "./login.js";

/**
 * Shows the form in `main`, and returns once the broker has accepted a login.
 * @param {HTMLElement} main
 * @param {string} why Said at first, unless it is empty.
 * @returns {Promise<void>}
 */
export function signIn(main, why) {
  const user = input({ name: "user", autocomplete: "username", autocapitalize: "none" });
  const pass = input({
    name: "password",
    type: "password",
    autocomplete: "current-password",
    required: true,
  });
  const problem = Object.assign(el("p.alert.bad", why), { role: "alert", hidden: !why });
  const form = el(
    "form.card.sign-in",
    el("h1", "Sign in"),
    problem,
    el("label", "User", user),
    el("label", "Password or token", pass),
    el("button", "Sign in"),
  );
  main.replaceChildren(form);
  document.title = "Sign in · Tickwell";
  user.focus();
  return new Promise((resolve) => {
    form.onsubmit = async (event) => {
      event.preventDefault();
      const login = { user: user.value.trim(), pass: pass.value };
      try {
        await request("GET", "user", {}, { login });
        keepLogin(login);
        resolve();
      } catch (error) {
        const isWrong = error instanceof Refusal && error.code === "login-refused";
        fill(problem, isWrong ? "Wrong user or password." : /** @type {Error} */ (error).message);
        problem.hidden = false;
        pass.select();
      }
    };
  });
}
