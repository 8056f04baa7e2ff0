// The route is the URL fragment. It holds all view state, so that every view has a link.

const getRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function buildLink(values) {
  const entries = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return `#${new URLSearchParams(entries)}`;
}

const extendLink = (changes) => buildLink({ ...getRoute(), ...changes });

/** Change the route without adding an entry to the browser's history. */
function updateRoute(changes) {
  const { state } = history;
  location.replace(extendLink(changes));
  if (state) history.replaceState(state, "");
}

const NO_TRIAL = { case: null, target: null, repeat: null, beside: null, "beside-repeat": null };

/** Follow a link to a trial, and record the previous route for `closeTrialRoute`. */
function openTrialRoute(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const previousLink = extendLink({});
  location.assign(event.currentTarget.href);
  history.replaceState({ previousLink }, "");
}

/** Go back if the previous history entry is the destination, so that no duplicate remains. */
function closeTrialRoute() {
  if (history.state?.previousLink === extendLink(NO_TRIAL)) return history.back();
  history.replaceState(null, "");
  updateRoute(NO_TRIAL);
}
