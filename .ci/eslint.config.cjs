const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  js.configs.recommended,
  { languageOptions: { globals: globals.browser } },
  {
    // It follows charts.js in one module.
    files: ["src/sim/page/report.js"],
    languageOptions: {
      globals: { element: "readonly", number: "readonly", seconds: "readonly", timeline: "readonly" },
    },
  },
];
