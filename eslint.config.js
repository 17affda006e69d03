import js from "@eslint/js";
import globals from "globals";

const browser = ["src/listen/http/console/**", "examples/browser/**"];

export default [
  { ignores: ["target", "fuzz/target", ".venv", "src/listen/http/console/vendor"] },
  js.configs.recommended,
  { rules: { eqeqeq: ["error", "smart"], "prefer-const": "error", "no-var": "error" } },
  { ignores: browser, languageOptions: { globals: globals.nodeBuiltin } },
  // The console's tests hand functions to the page.
  { files: [...browser, "tests/console/**"], languageOptions: { globals: globals.browser } },
  { files: ["**/*.mjs", "tests/**"], languageOptions: { globals: { process: "readonly" } } },
];
