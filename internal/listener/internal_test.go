package listener

import (
	"errors"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	internalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/bootstrap/internal_listener/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
)

func TestABacklogIsBounded(t *testing.T) {
	services := &extension.Services{}
	registry := extension.NewRegistry(extension.Extension{Bootstrap: extension.NewFactory(
		func(extension.Context, *internalv3.InternalListener) extension.Facility {
			return extension.InternalBuffer(10)
		})})
	registry.Install(extension.Context{Scope: compiletest.NewResource(t).Scope(), Services: services},
		&corev3.TypedExtensionConfig{TypedConfig: compile.Pack(&internalv3.InternalListener{})})

	synctest.Test(t, func(t *testing.T) {
		b := newBacklog(services, "inner")
		first, _ := b.connect(extension.Handover{})
		_ = first.SetWriteDeadline(time.Now().Add(time.Second))
		if n, err := first.Write(make([]byte, 11)); n != 10 || !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("wrote %d bytes that nobody read, and then: %v", n, err)
		}
		for i := 2; i <= maxBacklog+1; i++ {
			if _, err := b.connect(extension.Handover{}); errors.Is(err, syscall.ECONNREFUSED) != (i > maxBacklog) {
				t.Fatalf("connection %d: %v", i, err)
			}
		}
		_ = b.Close()
		if _, err := first.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a connection that waited: %v", err)
		}
		if _, err := b.connect(extension.Handover{}); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("after closing: %v", err)
		}
	})
}
