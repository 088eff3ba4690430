package load

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"
)

const largestRead = 256 << 10

type http1Conn struct {
	target        Target
	conn          net.Conn
	reader        *bufio.Reader
	request, part []byte
}

// HTTP1 opens a connection that has one request under way at a time.
func HTTP1(target Target) (Conn, error) {
	conn, err := target.connect("http/1.1")
	if err != nil {
		return nil, err
	}
	return &http1Conn{target: target, conn: conn, reader: bufio.NewReader(conn), part: make([]byte, min(len(target.Reply)+1, largestRead))}, nil
}

func (c *http1Conn) Close() { _ = c.conn.Close() }

func (c *http1Conn) Saturate(deadline time.Time) (replies int, err error) {
	_ = c.conn.SetDeadline(deadline.Add(patience))
	for ; err == nil && (replies == 0 || time.Now().Before(deadline)); replies++ {
		err = c.exchange()
	}
	return replies, err
}

func (c *http1Conn) follow(due <-chan time.Time, end time.Time) (latencies []time.Duration, err error) {
	_ = c.conn.SetDeadline(end.Add(patience))
	for since := range due {
		if err := c.exchange(); err != nil {
			return nil, err
		}
		latencies = append(latencies, time.Since(since))
	}
	return latencies, nil
}

func (c *http1Conn) exchange() error {
	c.request = fmt.Appendf(c.request[:0], "GET %s HTTP/1.1\r\nHost: %s\r\n", c.target.Path(), c.target.Address)
	if c.target.Authorization != nil {
		c.request = fmt.Appendf(c.request, "Authorization: %s\r\n", c.target.Authorization())
	}
	c.request = append(c.request, "\r\n"...)
	if _, err := c.conn.Write(c.request); err != nil {
		return err
	}
	resp, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return StatusError(resp.Status[:3])
	}
	for missing := c.target.Reply; ; {
		n, err := resp.Body.Read(c.part)
		var matches bool
		missing, matches = bytes.CutPrefix(missing, c.part[:n])
		switch ended := errors.Is(err, io.EOF); {
		case !matches, ended && len(missing) > 0:
			return ErrWrongBody
		case ended:
			return nil
		case err != nil:
			return err
		}
	}
}
