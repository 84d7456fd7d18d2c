// See ../runtimes.py.
package main

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func serve(address string) {
	listener := must(net.Listen("tcp", address))
	for {
		go func(peer net.Conn) {
			must(io.Copy(peer, peer))
			peer.Close()
		}(must(listener.Accept()))
	}
}

func exchange(address, path string, digests chan<- []byte) {
	server := must(net.Dial("tcp", address)).(*net.TCPConn)
	go func() {
		must(io.Copy(server, must(os.Open(path))))
		server.CloseWrite()
	}()
	digest := sha256.New()
	must(io.Copy(digest, server))
	digests <- digest.Sum(nil)
}

func main() {
	address := net.JoinHostPort(os.Args[2], os.Args[3])
	if os.Args[1] == "server" {
		serve(address)
	}
	connections := must(strconv.Atoi(os.Args[5]))
	digests := make(chan []byte)
	for i := 0; i < connections; i++ {
		go exchange(address, os.Args[4], digests)
	}
	for i := 0; i < connections; i++ {
		fmt.Printf("%x\n", <-digests)
	}
}
