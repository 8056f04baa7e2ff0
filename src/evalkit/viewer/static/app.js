// The application shell and the router.

const THEME_KEY = "evalkit-theme";
const MIN_POLL_INTERVAL_MS = 1000;
const POLL_BACKOFF_FACTOR = 5; // Limits the share of time that reloading a large run takes.

/** Browsers refuse storage to some files and frames. The theme then lasts for one visit. */
function accessStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? system) === "dark" ? "light" : "dark";
  accessStorage((storage) => storage.setItem(THEME_KEY, dataset.theme));
}

function renderTopBar() {
  const link = (view, label) =>
    createElement("a", { href: buildLink({ view }), "data-view": view }, label);
  return createElement(
    "header.top",
    createElement("strong.brand", "evalkit"),
    !INITIAL_DATA.run &&
      createElement("nav.tabs", link("runs", "Runs"), link("compare", "Compare")),
    createElement(
      "div.row",
      renderButton("Theme", toggleTheme),
      renderButton("Keys", () => keyHelp.showModal()),
    ),
  );
}

/** A page has a `title` and an `element`, and may `update` itself when the route changes.
    While it `isLive`, its `refresh` method is called periodically. */
async function buildPage(values) {
  if (INITIAL_DATA.run) return new RunPage(new Run(INITIAL_DATA.run));
  if (values.view === "runs") return buildRunsPage(await fetchJson("runs"));
  if (values.view === "compare") return buildComparePage(values);
  if (values.view === "label") return buildLabelPage(values);
  await lastLabelWrite; // The corrected rates must include it.
  return new RunPage(new Run(await fetchJson("run", { run: values.run })));
}

const displayed = { key: null, page: null };

/** Refresh `page` for as long as it is live and displayed. */
async function pollLivePage(page) {
  const errorNotice = createElement("div");
  for (let elapsedMs = 0; page.isLive; ) {
    await sleep(Math.max(MIN_POLL_INTERVAL_MS, elapsedMs * POLL_BACKOFF_FACTOR));
    if (page !== displayed.page) return;
    if (document.hidden) continue;
    const startTime = performance.now();
    try {
      await page.refresh();
      errorNotice.remove();
      if (page === displayed.page) document.title = `${page.title} - evalkit`;
    } catch (error) {
      page.element.prepend(setChildren(errorNotice, renderNotice("errored", error.message)));
    }
    elapsedMs = performance.now() - startTime;
  }
}

/** Build the displayed page again. */
function reloadPage() {
  displayed.key = null;
  return renderRoute();
}

async function renderRoute() {
  const values = getRoute();
  if (!INITIAL_DATA.run && !values.view && !values.run)
    return updateRoute({ run: INITIAL_DATA.first });
  const { view, run, old, new: newer } = values;
  const sample = view === "label" && [values.size, values.seed, values.check];
  const targets = [values["old-target"], values["new-target"]];
  const key = JSON.stringify([view, run, old, newer, targets, sample]);
  if (key !== displayed.key) {
    const main = document.querySelector("main");
    Object.assign(displayed, { key, page: null });
    drawer.hide();
    main.ariaBusy = "true";
    const page = await buildPage(values).catch((error) => {
      return { title: "Error", element: renderNotice("errored", error.message) };
    });
    if (key !== displayed.key) return;
    displayed.page = page;
    document.title = `${page.title} - evalkit`;
    for (const link of document.querySelectorAll("[data-view]")) {
      link.ariaCurrent = link.dataset.view === view ? "page" : null;
    }
    setChildren(main, page.element).ariaBusy = null;
    scrollTo(0, 0);
    pollLivePage(page);
  }
  displayed.page?.update?.(getRoute());
}

const savedTheme = accessStorage((storage) => storage.getItem(THEME_KEY));
if (savedTheme) document.documentElement.dataset.theme = savedTheme;
setChildren(document.querySelector("main"));
document.body.prepend(renderTopBar(), drawer.element, keyHelp);
addEventListener("hashchange", renderRoute);
addEventListener("keydown", (event) => displayed.page && handleKey(event, displayed.page));
renderRoute();
