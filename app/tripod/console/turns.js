// Makes requests take turns. A browser opens only six connections to a host, and the health check needs a free one.

function queue(mostAtOnce) {
  const waiting = [];
  let running = 0;
  function next() {
    while (running < mostAtOnce && waiting.length) {
      running++;
      waiting.shift()().finally(() => (running--, next()));
    }
  }
  // Resolves to what `work` gives. Work whose `signal` has aborted is never begun, and `isUrgent` work goes first.
  return (work, signal, isUrgent = false) =>
    new Promise((resolve, reject) => {
      const run = async () => (signal.throwIfAborted(), work());
      waiting[isUrgent ? "unshift" : "push"](() => run().then(resolve, reject));
      next();
    });
}

export const inUploadTurn = queue(3);
// For heat maps and comparisons, which may take minutes.
export const inSlowTurn = queue(1);
