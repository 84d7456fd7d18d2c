import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.HexFormat;
import java.util.concurrent.Callable;
import java.util.concurrent.atomic.AtomicInteger;

/** See ../runtimes.py. */
public class Echo {
  private static final int PIECE = 1 << 16;
  static final AtomicInteger openConnections = new AtomicInteger();

  public static void main(String[] arguments) throws IOException {
    var address = new InetSocketAddress(arguments[1], Integer.parseInt(arguments[2]));
    if (arguments[0].equals("server")) {
      serve(address);
    }
    for (int i = 0; i < Integer.parseInt(arguments[4]); ++i) {
      var server = SocketChannel.open(address);
      start(() -> send(Path.of(arguments[3]), server));
      start(() -> printDigest(server));
    }
  }

  private static void serve(InetSocketAddress address) throws IOException {
    var selector = Selector.open();
    var listener = ServerSocketChannel.open().bind(address);
    listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
    for (;;) {
      selector.select();
      for (var key : selector.selectedKeys()) {
        if (key.isAcceptable()) {
          listener.accept().configureBlocking(false)
              .register(selector, SelectionKey.OP_READ, ByteBuffer.allocateDirect(PIECE));
          openConnections.incrementAndGet();
        } else {
          echo(key);
        }
      }
      selector.selectedKeys().clear();
    }
  }

  private static void echo(SelectionKey key) throws IOException {
    var peer = (SocketChannel) key.channel();
    var buffer = (ByteBuffer) key.attachment();
    if (key.isReadable() && peer.read(buffer) < 0) {
      peer.close();
      openConnections.decrementAndGet();
      return;
    }
    peer.write(buffer.flip());
    key.interestOps(buffer.hasRemaining() ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
    buffer.compact();
  }

  private static Void send(Path path, SocketChannel server) throws IOException {
    try (var file = FileChannel.open(path)) {
      for (long sent = 0; sent < file.size();) {
        sent += file.transferTo(sent, file.size() - sent, server);
      }
    }
    server.shutdownOutput();
    return null;
  }

  private static Void printDigest(SocketChannel server) throws Exception {
    var digest = MessageDigest.getInstance("SHA-256");
    for (var buffer = ByteBuffer.allocate(PIECE); server.read(buffer) >= 0; buffer.clear()) {
      digest.update(buffer.flip());
    }
    System.out.println(HexFormat.of().formatHex(digest.digest()));
    return null;
  }

  static void start(Callable<Void> task) {
    new Thread(() -> {
      try {
        task.call();
      } catch (Exception failure) {
        failure.printStackTrace();
        System.exit(1);
      }
    }).start();
  }
}
