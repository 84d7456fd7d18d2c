// See ../runtimes.py.
const crypto = require('crypto');
const fs = require('fs');
const net = require('net');

const [role, host, port, path, connections] = process.argv.slice(2);

if (role === 'server') {
  net.createServer({allowHalfOpen: true}, (peer) => peer.pipe(peer)).listen(Number(port), host);
} else {
  for (let i = 0; i < Number(connections); ++i) {
    const digest = crypto.createHash('sha256');
    fs.createReadStream(path)
        .pipe(net.connect(Number(port), host))
        .on('data', (data) => digest.update(data))
        .on('end', () => console.log(digest.digest('hex')));
  }
}
