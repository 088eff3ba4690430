package orca

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"time"

	servicev3 "github.com/cncf/xds/go/xds/service/orca/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/internal/backoff"
	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

const (
	streamPath = "/xds.service.orca.v3.OpenRcaService/StreamCoreMetrics"
	// framePrefix is a flag for compression and four bytes of length.
	framePrefix = 5
	maxReport   = 64 << 10
)

var errUnimplemented = errors.New("it does not serve " + streamPath)

// Source is an endpoint that is asked for reports.
type Source struct {
	Scheme, Authority string
	// Connect opens an HTTP/2 connection outside the cluster's pools.
	Connect func(context.Context, codec.ConnOwner) (codec.ClientConn, error)
	// Log names the cluster and the endpoint.
	Log *slog.Logger
}

// Follow takes the reports that source streams, until ctx ends or it turns out to have no such service.
func (s *Scale) Follow(ctx context.Context, source Source) {
	retry := backoff.Policy{Base: 500 * time.Millisecond, Max: 30 * time.Second}
	for failures := 1; ; failures++ {
		err := s.listen(ctx, source, func(r *Report) {
			failures = 1
			s.Take(r)
		})
		if errors.Is(err, errUnimplemented) {
			source.Log.Warn("endpoint reports no load, so it keeps the median weight", "error", err)
			return
		}
		source.Log.Debug("stream of load reports ended", "error", err)
		if backoff.Sleep(ctx, retry.Delay(failures)) != nil {
			return
		}
	}
}

// closeSignal is the owner of a connection that carries one request.
type closeSignal chan struct{}

func (closeSignal) StreamEnded()     {}
func (closeSignal) CapacityChanged() {}
func (c closeSignal) Closed(error)   { close(c) }

func (s *Scale) listen(ctx context.Context, source Source, take func(*Report)) error {
	question, err := proto.Marshal(&servicev3.OrcaLoadReportRequest{ReportInterval: durationpb.New(s.policy.Stream.period)})
	if err != nil {
		return err
	}
	closed := make(closeSignal)
	client, err := source.Connect(ctx, closed)
	if err != nil {
		return err
	}
	defer func() {
		client.Close()
		<-closed
	}()
	if !client.Reserve() {
		return &message.UpstreamError{Reason: message.ConnectionTerminated}
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	req := message.NewRequest(ctx, "POST", source.Authority, streamPath)
	req.Scheme, req.Info.Protocol = source.Scheme, message.HTTP2
	req.Header.Add("te", "trailers")
	req.Header.Add("content-type", "application/grpc")
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(question))), question...)
	req.Body, req.ContentLength = message.BytesBody(frame), int64(len(frame))
	resp, err := client.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Close()
	switch {
	case resp.Status == 404, resp.Header.Get("grpc-status") == strconv.Itoa(int(codes.Unimplemented)):
		return errUnimplemented
	case resp.Status != 200:
		return fmt.Errorf("HTTP status %d", resp.Status)
	}
	return readReports(message.BodyReader(resp.Body), take)
}

func readReports(body io.Reader, take func(*Report)) error {
	for {
		var prefix [framePrefix]byte
		if _, err := io.ReadFull(body, prefix[:]); err != nil {
			return err
		}
		size := binary.BigEndian.Uint32(prefix[1:])
		if prefix[0] != 0 || size > maxReport {
			return errors.New("a report is compressed or too large")
		}
		data, report := make([]byte, size), new(Report)
		if _, err := io.ReadFull(body, data); err != nil {
			return err
		}
		if err := proto.Unmarshal(data, report); err != nil {
			return err
		}
		take(report)
	}
}
