// Who is signed in. The tab keeps the login, so a reload needs none and closing the tab ends it.

const KEY = "tickwell-login";

/** @typedef {{user: string, pass: string}} Login With no user, `pass` is a token. */

/** @returns {Login | null} */
export const currentLogin = () => JSON.parse(sessionStorage.getItem(KEY) ?? "null");

/** @param {Login} login */
export const keepLogin = (login) => sessionStorage.setItem(KEY, JSON.stringify(login));

export const forgetLogin = () => sessionStorage.removeItem(KEY);

/**
 * The value of an `Authorization` header.
 * @param {Login} login
 */
export function basic({ user, pass }) {
  return `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`${user}:${pass}`)))}`;
}
