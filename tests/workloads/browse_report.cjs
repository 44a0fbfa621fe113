// Uses a report in Chromium as a person would, and prints what it saw.
// Usage: browse_report.cjs CHROMIUM REPORT SEARCH [SCREENSHOT]
const { chromium } = require("playwright-core");

const [executablePath, report, search, screenshot] = process.argv.slice(2);

(async () => {
  const args = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"];
  const browser = await chromium.launch({ executablePath, args, timeout: 0 });
  const page = await browser.newPage({ viewport: { width: 1240, height: 900 }, offline: true });
  page.setDefaultTimeout(240_000);
  const seen = { problems: [], requests: [] };
  page.on("pageerror", (error) => seen.problems.push(error.message));
  page.on("console", (message) => seen.problems.push(message.text()));
  page.on("dialog", (dialog) => (seen.problems.push("a dialog"), dialog.dismiss()));
  page.on("request", (request) => seen.requests.push(request.url()));
  const text = (selector) => page.locator(selector).allInnerTexts();

  const started = Date.now();
  await page.goto(`file://${report}`);
  seen.range = await page.innerText("#range");
  seen.secondsToOpen = (Date.now() - started) / 1000;
  seen.sections = await text("section:not([hidden]) > h2");
  for (const id of ["coverage", "sessions", "tools", "findings", "comparison"]) seen[id] = await page.innerText(`#${id}`);
  seen.elements = await page.locator("*").count();
  if (screenshot) await page.screenshot({ path: screenshot, fullPage: true });

  await page.click("#findings a >> nth=0");
  seen.cited = await text(".part.cited");
  await page.selectOption("#outcome", "tool_error");
  seen.failed = await page.innerText("#range");
  await page.click("#chart", { position: { x: 600, y: 8 } });
  seen.clicked = await text("details[open] > summary");
  await page.click("#clear");
  await page.fill("#search", search);
  seen.found = await page.innerText("#range");
  await page.click("#list summary >> nth=0");
  await page.waitForSelector("#list pre");
  seen.opened = await text("#list .part");
  seen.injected = await page.locator("img, iframe, b").count();
  console.log(JSON.stringify(seen));
  await browser.close();
})();
