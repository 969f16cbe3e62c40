// One tab's runs. The tab keeps its result and its error, and runs on while another is in view.

import { element } from "./dom.js";
import { askForKey } from "./key.js";

export class Runner {
  result = element("section", { id: "result", "aria-label": "Result" });
  error = null;
  /** What the run is doing, or that it was stopped. */
  activity = "";
  startedAt = 0;
  #controller = null;
  #ended = Promise.resolve();
  #onChange;
  #onEnd;

  constructor(onChange, onEnd) {
    this.#onChange = onChange;
    this.#onEnd = onEnd;
  }

  get isRunning() {
    return this.#controller !== null;
  }

  /** Run `action` in place of any run so far. With `adds`, the result so far stays. */
  start(action, { adds = false } = {}) {
    this.stop();
    const own = (this.#controller = new AbortController());
    this.error = null;
    this.startedAt = Date.now();
    this.#say("Working");
    // The run before ends first, so that it cannot write into this one's result.
    this.#ended = this.#ended.then(async () => {
      if (!adds && !own.signal.aborted) this.result.replaceChildren();
      const error = await this.#attempt(action, own.signal);
      if (this.#controller !== own) return;
      const wasStopped = error && own.signal.aborted;
      this.#controller = null;
      this.error = wasStopped ? null : error;
      this.#say(wasStopped ? "Stopped before the reply was whole." : "");
      this.#onEnd();
    });
  }

  stop() {
    this.#controller?.abort();
  }

  /** Show why a run cannot start, and leave the result as it is. */
  refuse(error) {
    // The reason that a result is cut short must outlast this error.
    this.error = Object.assign(error, { covers: this.#lastingError() });
    this.#onChange();
  }

  /** Drop the error if it `isOver`, unless it says why the result is cut short. */
  dropError(isOver = () => true) {
    if (!this.error || !isOver(this.error)) return;
    this.error = this.#lastingError();
    this.#onChange();
  }

  #lastingError() {
    return this.error?.cutsResult ? this.error : (this.error?.covers ?? null);
  }

  /** Run `action`, again if it needed a key and got one, and return its error or null. */
  async #attempt(action, signal) {
    const say = (activity) => signal.aborted || this.#say(activity);
    const extend = (more) => this.start(more, { adds: true });
    while (true) {
      try {
        signal.throwIfAborted();
        await action({ result: this.result, signal, say, extend });
        return null;
      } catch (error) {
        if (signal.aborted || error.status !== 401 || !(await askForKey(error))) return error;
      }
    }
  }

  #say(activity) {
    this.activity = activity;
    this.#onChange();
  }
}
