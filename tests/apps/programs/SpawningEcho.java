import java.io.IOException;

/** Echo's server, with a thread that starts one child after another. See ../runtimes.py. */
public class SpawningEcho {
  public static void main(String[] arguments) throws IOException {
    Echo.start(SpawningEcho::spawnForever);
    Echo.main(arguments);
  }

  /** Prints a line for each child that started while there were connections. */
  private static Void spawnForever() throws Exception {
    for (;;) {
      boolean underLoad = Echo.openConnections.get() > 0;
      int status = new ProcessBuilder("/bin/true").start().waitFor();
      if (status != 0) {
        throw new IOException("a child ended with status " + status);
      }
      if (underLoad) {
        System.out.println("spawned");
      }
    }
  }
}
