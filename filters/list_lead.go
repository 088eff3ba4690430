package filters

import (
	"github.com/sendling/sendling/internal/extension"
)

func leadList() []extension.Extension {
	return []extension.Extension{}
}
