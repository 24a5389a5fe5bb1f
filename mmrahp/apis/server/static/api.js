// The client of the HTTP API.

export async function sendRequest(path, options = {}) {
  const response = await fetch(`api/${path}`, options).catch((error) => {
    throw options.signal?.aborted ? error : new Error('The server did not respond. Is it still running?');
  });
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const { detail } = await response.json().catch(() => ({ detail: `Error ${response.status} ${response.statusText}` }));
  throw Object.assign(new Error(detail), { status: response.status });
}

export function postJson(path, body, signal) {
  const headers = { 'Content-Type': 'application/json' };
  return sendRequest(path, { method: 'POST', headers, body: JSON.stringify(body), signal });
}

// An image whose features the server keeps. `upload(signal)` requests a scene id for it.
export class Scene {
  id = null;

  constructor(name, upload) {
    Object.assign(this, { name, upload });
  }

  static fromFile(file) {
    const body = new FormData();
    body.append('photo', file);
    return new Scene(file.name, (signal) => sendRequest('scenes', { method: 'POST', body, signal }));
  }

  async register(signal) {
    this.id = (await (await this.upload(signal)).json()).id;
  }

  // Uploads the image again if the server has evicted it or was restarted.
  async post(path, body, signal) {
    const send = () => postJson(`scenes/${this.id}/${path}`, body, signal);
    try {
      return await send();
    } catch (error) {
      if (error.status !== 404) throw error;
      await this.register(signal);
      return send();
    }
  }
}

// Each `restart` aborts the previous request, which also stops its work on the server.
export class LatestRequest {
  #controller = null;

  abort() {
    this.#controller?.abort();
  }

  restart() {
    this.abort();
    this.#controller = new AbortController();
    return this.#controller.signal;
  }
}
