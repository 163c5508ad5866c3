// Holds one session of onnxruntime-web for node.py, and answers one call at a time.
// A call is a JSON object and the bytes of its tensors, each after its length. An answer is a line of JSON that starts
// with a zero byte, and then such bytes. Answers go to stderr, since the runtime prints its profiles to stdout.
import fs from "node:fs";
import { createRequire } from "node:module";
import v8 from "node:v8";
import { isMainThread, parentPort, Worker } from "node:worker_threads";

const ARRAYS = {
  float16: Uint16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

// V8 compiles a function roughly at its first call, and well once it has run for long. That suits loading, which takes
// seconds otherwise. But kernels are compiled well at once, so that a second run is as fast as a page's hundredth.
const compileWell = (isOn) => v8.setFlagsFromString(isOn ? "--no-liftoff" : "--liftoff");

class Host {
  async start({ folder, threads }) {
    this.ort = createRequire(import.meta.url)(folder);
    this.ort.env.wasm.numThreads = threads;
    this.ort.env.logLevel = "fatal";
    // The first session loads the WebAssembly. One of no bytes can fail only after that, if all is well.
    const refusal = await this.ort.InferenceSession.create(new Uint8Array()).catch((error) => error);
    if (!/ERROR_CODE/.test(refusal?.message)) throw refusal;
  }

  async open({ path, data, options }) {
    const externalData = Object.entries(data).map(([path, data]) => ({ path, data }));
    compileWell(false);
    const before = await this.memory(), start = performance.now();
    this.session = await this.ort.InferenceSession.create(fs.readFileSync(path), { ...options, externalData });
    return { inputs: this.session.inputNames, milliseconds: performance.now() - start, ...before };
  }

  async feed({ tensors }, buffers) {
    compileWell(true);
    const made = ({ type, dims, strings }) =>
      new this.ort.Tensor(type, strings ?? new ARRAYS[type](buffers.shift()), dims);
    this.inputs = Object.fromEntries(tensors.map((tensor) => [tensor.name, made(tensor)]));
  }

  async run() {
    const outputs = Object.entries(await this.session.run(this.inputs));
    const tensors = [], buffers = [];
    for (const [name, { type, dims, data }] of outputs) {
      if (type === "string") {
        tensors.push({ name, type, dims, strings: data });
      } else if (type in ARRAYS) {
        tensors.push({ name, type, dims });
        buffers.push(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
      }
    }
    return { tensors, buffers };
  }

  async time() {
    const start = performance.now();
    await this.session.run(this.inputs);
    return { seconds: (performance.now() - start) / 1000 };
  }

  async endProfiling() {
    this.session.endProfiling();
  }

  async close() {
    await this.session.release();
    this.session = this.inputs = undefined;
  }

  async memory() {
    return { residentBytes: process.memoryUsage.rss() };
  }
}

function serve() {
  const host = new Host();
  new Worker(new URL(import.meta.url)).on("message", async ([text, ...given]) => {
    const call = JSON.parse(Buffer.from(text).toString());
    const failed = (error) => ({ error: String(error?.message ?? error), isFatal: !isRefusal(error) });
    const { buffers = [], ...answer } = (await host[call.method](call, given).catch(failed)) ?? {};
    process.stderr.write(`\n\0${JSON.stringify({ ...answer, sizes: buffers.map((buffer) => buffer.length) })}\n`);
    buffers.forEach((buffer) => process.stderr.write(buffer));
  });
}

// After a trap or an uncaught C++ exception, the runtime's memory is in no known state.
const isRefusal = (error) => error instanceof Error && !(error instanceof WebAssembly.RuntimeError);

// In a thread of its own, so that the end of the input ends the process even while a kernel runs.
function readCalls() {
  const read = (size) => {
    const bytes = new Uint8Array(size);
    for (let done = 0; done < size; ) done += fs.readSync(0, bytes, done, Math.min(size - done, 1 << 30)) || stop();
    return bytes.buffer;
  };
  const stop = () => process.kill(process.pid, "SIGKILL");
  const length = () => new DataView(read(4)).getUint32(0, true);
  try {
    for (;;) {
      const parts = Array.from({ length: length() }, () => read(length()));
      parentPort.postMessage(parts, parts);
    }
  } finally {
    stop();
  }
}

if (isMainThread) serve();
else readCalls();
