// Runs and trials, from the file itself or from the server.

const INITIAL_DATA = JSON.parse(document.getElementById("start").textContent);
const STATUS_BY_LETTER = Object.fromEntries(
  STATUSES_BY_SEVERITY.map((status) => [status[0], status]),
);
const SEARCH_BATCH_SIZE = 1000;

async function requestJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The viewer does not answer. Start it again with `evalkit view`.");
  });
  const data = await response.json();
  if (!response.ok) throw new Error(data.error);
  return data;
}

const fetchJson = (path, values = {}) => requestJson(`api/${path}?${new URLSearchParams(values)}`);

function postJson(path, data) {
  const headers = { "Content-Type": "application/json", "X-Evalkit-Token": INITIAL_DATA.token };
  return requestJson(`api/${path}`, { method: "POST", headers, body: JSON.stringify(data) });
}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Both sources return objects that map a trial index to its trial. */
const servedTrials = {
  async loadBatch(run, trialIndex) {
    return (await fetchJson("trials", { run: run.id, first: trialIndex, count: 1 })).trials;
  },
  async *iterateBatches(run) {
    for (let first = 0; first < run.statuses.length;) {
      const { trials, next } = await fetchJson("trials", {
        run: run.id,
        first,
        count: SEARCH_BATCH_SIZE,
      });
      yield trials;
      first = next;
    }
  },
};

const embeddedTrials = {
  /** Wait until the browser has parsed the batch that contains `trialIndex`. */
  async waitForBatches(trialIndex) {
    for (;;) {
      const batches = [...document.querySelectorAll("script[data-first]")];
      if (document.readyState !== "loading" || batches.at(-1)?.dataset.first > trialIndex) {
        return batches.filter((batch) => batch.dataset.first <= trialIndex);
      }
      await sleep(50);
    }
  },
  parseBatch(batch) {
    try {
      return JSON.parse(batch.textContent);
    } catch {
      throw new Error("This file is cut short. Write it again with `evalkit report --html`.");
    }
  },
  async loadBatch(run, trialIndex) {
    return this.parseBatch((await this.waitForBatches(trialIndex)).at(-1));
  },
  async *iterateBatches() {
    for (const batch of await this.waitForBatches(Infinity)) {
      yield this.parseBatch(batch);
      await sleep(0); // Yields to the event loop, to keep the page responsive.
    }
  },
};

const trialSource = INITIAL_DATA.run ? embeddedTrials : servedTrials;

/** A run overview. Trial indexes are ordered by case, then target, then repeat. */
class Run {
  constructor(data) {
    Object.assign(this, data);
    this.cases = data.cases.map(([key, n], index) => ({
      index,
      key,
      description: data.descriptions[n],
    }));
  }

  /** Return the change of a case on a target relative to the baseline, if any. */
  getChange(item, target) {
    if (!this.baseline) return undefined;
    const toEntries = (rows, word) => rows.map((row) => [`${row.new}\n${row.key}`, word]);
    const { regressions, fixes, added, excluded } = this.baseline;
    this.changes ??= new Map([
      ...toEntries(regressions, "worse"),
      ...toEntries(fixes, "better"),
      ...toEntries(added, "added"),
      ...toEntries(excluded, "set apart"),
    ]);
    return this.changes.get(`${this.targets[target]}\n${item.key}`);
  }

  getCaseByKey(key) {
    this.byKey ??= new Map(this.cases.map((item) => [item.key, item]));
    return this.byKey.get(key);
  }

  /** Return a case's repeats on a target, or null if the run did not plan them. */
  getCell(item, target) {
    const first = (item.index * this.targets.length + target) * this.repeats;
    if (this.statuses[first] === "-") return null;
    const statuses = Array.from(
      this.statuses.substr(first, this.repeats),
      (s) => STATUS_BY_LETTER[s],
    );
    const status = STATUSES_BY_SEVERITY.find((worst) => statuses.includes(worst));
    const passes = statuses.filter((each) => each === "passed").length;
    const change = this.getChange(item, target);
    return { first, statuses, status, passes, change, worstRepeat: statuses.indexOf(status) };
  }

  getCells(item) {
    return this.targets.map((_, target) => this.getCell(item, target));
  }

  /** Return the indexes of all of a case's trials. */
  getTrialIndexes(item) {
    const width = this.targets.length * this.repeats;
    return Array.from({ length: width }, (_, offset) => item.index * width + offset);
  }

  getTargetIndex(trialIndex) {
    return Math.floor(trialIndex / this.repeats) % this.targets.length;
  }

  getCaseByTrialIndex(trialIndex) {
    return this.cases[Math.floor(trialIndex / (this.targets.length * this.repeats))];
  }

  /** The names of the checks, or the kind of error, for which a trial did not pass. */
  getCauses(trialIndex) {
    return this.causes[this.cause[trialIndex]];
  }

  async loadTrial(trialIndex) {
    const trial = (await trialSource.loadBatch(this, trialIndex))[trialIndex];
    if (!trial) throw new Error("This trial is missing. The report may have been cut short.");
    bindAttachments(trial, (digest) => loadAttachment(this, trialIndex, digest));
    return trial;
  }
}
