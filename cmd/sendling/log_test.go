package main

import (
	"bytes"
	"errors"
	"log/slog"
	"strings"
	"testing"

	"go.opentelemetry.io/otel"
	"google.golang.org/grpc/grpclog"

	"github.com/sendling/sendling/internal/telemetry/logging"
)

func TestTheLibrariesLogThroughTheSpool(t *testing.T) {
	var out bytes.Buffer
	flush := spoolLog(slog.New(logging.NewHandler(&out, slog.LevelInfo)))
	otel.Handle(errors.New("from OpenTelemetry"))
	grpclog.Error("from gRPC")
	grpclog.Info("chatter")
	flush()
	if text := out.String(); !strings.Contains(text, "from OpenTelemetry") || strings.Count(text, "from gRPC") != 1 || strings.Contains(text, "chatter") {
		t.Errorf("the log is %q", text)
	}
}
